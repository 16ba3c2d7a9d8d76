from django.conf import settings
from django.core.management import BaseCommand
from shop.models import Order
from shop.tasks import charge_order


class Command(BaseCommand):
    help = "Enqueue a charge for each unpaid order, whose task may be lost. Run it from cron."

    def handle(self, **options):
        if settings.BUG != "lost-task":
            for order in Order.objects.filter(is_paid=False):
                charge_order.delay(order.id)
