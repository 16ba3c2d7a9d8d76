"""A Django project in one file, which increments a counter in Redis."""

import os

import redis
from django.conf import settings
from django.core.management import execute_from_command_line
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], SECRET_KEY="test")
store = redis.Redis.from_url(os.environ["NINELIVES_URL"])
urlpatterns = [path("count", lambda request: HttpResponse(str(store.incr("count"))))]
application = get_wsgi_application()

if __name__ == "__main__":
    execute_from_command_line()
