from functools import partial
from uuid import uuid4

from django.db.models import F, Sum

from billing.models import Order, Product
from billing.services import (
    cancel_reservation,
    charge,
    record_effect,
    release_product,
    rename_product,
    reserve_product,
)
from sagas import Cancelled, Event, State, Success, Workflow, begin_saga, once, run, wait_for


class BaseFlow:
    processing = State(initial=True)
    completed = Success()
    cancelled = Cancelled()

    approve = Event(source=processing)
    comment = Event(source=processing)
    withdraw = Event(source=processing, target=cancelled)

    @comment.handler
    def record_comment(self, data):
        record_effect(self.item, "comment")

    @processing.enter
    async def process_order(self):
        values = await self.compute_values()
        once("result", record_effect, self.item, " ".join(map(str, values)))
        return self.completed


class Columns(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        product, total = Product.objects.get(name="bolt"), self.item.total
        returned = once("find", Product.objects.get, name="nut")
        returned_price = returned.price
        await wait_for(self.approve)
        return product.price, total, self.item.total, returned_price, returned.price


class Queries(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        cheap = Product.objects.filter(price__lt=50, name__in=["bolt", "nut"]).order_by("-price")
        values = [
            self.item.product.price,
            Order.objects.select_related("product").get(pk=self.item.pk).product.price,
            Order.objects.filter(product__price=10, pk=self.item.pk).exists(),
            list(cheap.values_list("price", flat=True)),
            [row["price"] for row in cheap.values("price")],
            [row.double for row in cheap.annotate(double=F("price") * 2)],
            cheap.aggregate(Sum("price"))["price__sum"],
            cheap.count(),
            self.item.product.order_set.filter(pk=self.item.pk, total=10).count(),
        ]
        await wait_for(self.approve)
        return [*values, self.item.product.price]


class Calls(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        for product in Product.objects.filter(name__in=["bolt", "nut"]).order_by("pk"):
            once("reserve", reserve_product, self.item, product)
            charged = await charge(self.item, product, product.price)
        created = once("create", Product.objects.create, name="gear", price=1)
        await wait_for(self.approve)
        once("rename", rename_product, created, "cog")
        return charged.name, created.name


class Assignment(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        self.item.code = uuid4().hex
        code = self.item.code
        await wait_for(self.approve)
        return [code == self.item.code != ""]


class ReadAdded(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        price = Product.objects.get(name="bolt").price
        await wait_for(self.approve)
        return [price]


class ReadRemoved(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        prices = Product.objects.get(name="nut").price, Product.objects.get(name="bolt").price
        await wait_for(self.approve)
        return prices


class ReadChanged(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        price = Product.objects.get(name="bolt").price
        await wait_for(self.approve)
        return [price]


class UndoMoved(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        async with begin_saga() as saga:
            work = partial(reserve_product, self.item, self.item.product)
            await saga.run("reserve", work, undo=partial(release_product, self.item))
            await wait_for(self.approve)
            saga.complete()
        return []


class UndoMovedWithoutAlias(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        async with begin_saga() as saga:
            work = partial(reserve_product, self.item, self.item.product)
            await saga.run("reserve", work, undo=partial(cancel_reservation, self.item))
            await wait_for(self.approve)
            saga.complete()
        return []


class ActorDeleted(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        name, key = self.actor.username, self.actor.pk
        await wait_for(self.approve)
        return name, self.actor.pk == key


class Parent(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        child = once("create", Order.objects.create, case_name="Child", product=self.item.product)
        return [(await run("child", child, workflow=Child)).status]


class Child(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        await wait_for(self.approve)
        return ["child"]


class Keys(BaseFlow, Workflow[Order]):
    async def compute_values(self):
        await wait_for(self.approve)
        return ["keys"]
