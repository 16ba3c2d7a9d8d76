from uuid import uuid4

import requests
from django.conf import settings

from shop.celery import app
from shop.models import Order


@app.task(acks_late=True)
def charge_order(order_id):
    key = str(uuid4()) if settings.BUG == "double-charge" else f"order-{order_id}"
    url = f"{settings.PAYMENTS_URL}/charges"
    requests.post(url, headers={"Idempotency-Key": key}, timeout=30).raise_for_status()
    Order.objects.filter(id=order_id).update(is_paid=True)
