from django.db import models


class Order(models.Model):
    cart = models.TextField(unique=True)
    is_paid = models.BooleanField(default=False)
