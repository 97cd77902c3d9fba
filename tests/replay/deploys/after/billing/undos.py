from billing.models import Effect


def release_product(order, product):
    Effect.objects.create(case_name=order.case_name, text=f"release {product.name}")


def cancel_reservation(order, product):
    Effect.objects.create(case_name=order.case_name, text=f"cancel {product.name}")
