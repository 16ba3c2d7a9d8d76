from django.db import migrations, models


class Migration(migrations.Migration):
    operations = (
        migrations.CreateModel(
            "Order",
            [
                ("id", models.BigAutoField(primary_key=True)),
                ("cart", models.TextField(unique=True)),
                ("is_paid", models.BooleanField(default=False)),
            ],
        ),
    )
