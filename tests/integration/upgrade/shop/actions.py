"""What users do to an order. Each function returns an action, which is called with the `Order`."""

from django.contrib.auth.models import User
from django.test import Client

import sagas
from sagas.models import Run

from . import workflows

USERNAME = "clerk"


def get_user():
    return User.objects.get(username=USERNAME)


def create_client(user):
    client = Client()
    client.force_login(user)
    return client


def get_run(order):
    return Run.objects.get(subject="shop.order.status", object_id=str(order.pk))


def send_event(name, key=None, **data):
    def send(order):
        workflow = getattr(workflows, get_run(order).workflow.removeprefix("shop."))
        getattr(workflow, name).send(order, actor=get_user(), data=data, key=key)

    return send


def add_part(name):
    return lambda order: order.parts.create(name=name)


def confirm_part(name):
    return lambda order: workflows.PartFlow.confirm.send(order.parts.get(name=name))


def reject_part(name):
    return lambda order: workflows.PartFlow.reject.send(order.parts.get(name=name))


def cancel_part(name):
    return lambda order: sagas.cancel(workflows.PartFlow.run_for(order.parts.get(name=name)))


def edit_order(**values):
    def edit(order):
        for field_name, value in values.items():
            setattr(order, field_name, value)
        order.save()

    return edit


def repair_run(repair, **options):
    return lambda order: repair(get_run(order), actor=get_user(), reason="requested by the customer", **options)


def repair_stuck_record(collection, repair_name):
    def post(order):
        run = get_run(order)
        record = getattr(run, collection).get(status="stuck")
        url = f"/api/runs/{run.pk}/{collection}/{record.pk}/{repair_name}/"
        response = create_client(get_user()).post(url, {"reason": "verified with the provider"})
        assert response.status_code == 200, response.content

    return post
