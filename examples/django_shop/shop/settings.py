import os

import dj_database_url

SECRET_KEY = "example"
ALLOWED_HOSTS = ["127.0.0.1"]
INSTALLED_APPS = ["shop"]
ROOT_URLCONF = "shop.urls"
DATABASES = {"default": dj_database_url.config()}
CELERY_BROKER_URL = os.environ.get("BROKER_URL")
PAYMENTS_URL = os.environ.get("PAYMENTS_URL")
BUG = os.environ.get("BUG")
