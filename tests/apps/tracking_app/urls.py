"""Views that save a basket and then its lines. Tests replace ``hooks``, which are called in between."""

from contextlib import nullcontext

from asgiref.sync import sync_to_async
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path

from tests.apps.tracking_app.models import Basket

hooks = []


def create_basket(request):
    with transaction.atomic() if "atomic" in request.GET else nullcontext():
        basket = Basket.objects.create()
    basket.lines.create()
    for hook in hooks:
        hook(basket)
    basket.lines.create()
    return HttpResponse()


async def create_basket_async(request):
    basket = await Basket.objects.acreate()
    await basket.lines.acreate()
    for hook in hooks:
        await sync_to_async(hook)(basket)
    await basket.lines.acreate()
    return HttpResponse()


def create_basket_and_stream(request):
    create_basket(request)
    return StreamingHttpResponse(iter(["created"]))


urlpatterns = [
    path("sync/", create_basket),
    path("async/", create_basket_async),
    path("stream/", create_basket_and_stream),
]
