from django.conf import settings
from django.db import transaction
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_POST

from shop.models import Order
from shop.tasks import charge_order


@require_POST
@transaction.atomic
def create_order(request):
    order, is_new = Order.objects.get_or_create(cart=request.POST["cart"])
    if is_new and settings.BUG == "early-task":
        charge_order.delay(order.id)
    elif is_new:
        charge_order.delay_on_commit(order.id)
    return JsonResponse({"id": order.id})


urlpatterns = [path("orders", create_order)]
