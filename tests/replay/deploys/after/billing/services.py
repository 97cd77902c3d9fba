from billing import undos
from billing.models import Effect

from sagas import activity

release_product = undos.release_product


def record_effect(order, text):
    Effect.objects.create(case_name=order.case_name, text=text)


def reserve_product(order, product):
    record_effect(order, f"reserve {product.name}")
    return product


def rename_product(product, name):
    product.name = name
    product.save()


@activity
def charge(order, product, amount):
    record_effect(order, f"charge {product.name} {amount}")
    return product
