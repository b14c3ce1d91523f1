from django.apps import AppConfig
from django.db.models.signals import post_migrate


class OrdersConfig(AppConfig):
    name = "orders"

    def ready(self):
        post_migrate.connect(self.seed, sender=self)

    def seed(self, **_):
        """After the store's own migration, as Django's permissions may be."""
        self.get_model("Order").objects.get_or_create(id=1_000_000)
