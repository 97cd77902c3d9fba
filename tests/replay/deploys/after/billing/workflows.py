from functools import partial
from uuid import uuid4

from billing.models import Article, Purchase
from billing.services import (
    charge,
    record_effect,
    rename_product,
    reserve_product,
)
from billing.undos import cancel_reservation, release_product
from django.db.models import F, Sum

from sagas import Cancelled, Event, State, Success, Workflow, begin_saga, once, run, wait_for


class BaseFlow:
    tracks = "stage"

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


class Columns(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        product, total = Article.objects.get(name="bolt"), self.item.amount
        returned = once("find", Article.objects.get, name="nut")
        returned_price = returned.unit_price
        added = product.weight, returned.weight, self.item.priority
        await wait_for(self.approve)
        return product.unit_price, total, self.item.amount, returned_price, returned.unit_price, *added


class Queries(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        cheap = Article.objects.filter(unit_price__lt=50, name__in=["bolt", "nut"]).order_by("-unit_price")
        values = [
            self.item.article.unit_price,
            Purchase.objects.select_related("article").get(pk=self.item.pk).article.unit_price,
            Purchase.objects.filter(article__unit_price=10, pk=self.item.pk).exists(),
            list(cheap.values_list("unit_price", flat=True)),
            [row["unit_price"] for row in cheap.values("unit_price")],
            [row.double for row in cheap.annotate(double=F("unit_price") * 2)],
            cheap.aggregate(Sum("unit_price"))["unit_price__sum"],
            cheap.count(),
            self.item.article.purchase_set.filter(pk=self.item.pk, amount=10).count(),
        ]
        await wait_for(self.approve)
        return [*values, self.item.article.unit_price]


class Calls(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        for product in Article.objects.filter(name__in=["bolt", "nut"]).order_by("pk"):
            once("reserve", reserve_product, self.item, product)
            charged = await charge(self.item, product, product.unit_price)
        created = once("create", Article.objects.create, name="gear", unit_price=1)
        await wait_for(self.approve)
        once("rename", rename_product, created, "cog")
        return charged.name, created.name


class Assignment(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        self.item.reference = uuid4().hex
        code = self.item.reference
        await wait_for(self.approve)
        return [code == self.item.reference != ""]


class ReadAdded(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        prices = Article.objects.get(name="nut").unit_price, Article.objects.get(name="bolt").unit_price
        await wait_for(self.approve)
        return prices


class ReadRemoved(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        price = Article.objects.get(name="bolt").unit_price
        await wait_for(self.approve)
        return [price]


class ReadChanged(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        price = Article.objects.get(name__iexact="bolt").unit_price
        await wait_for(self.approve)
        return [price]


class UndoMoved(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        async with begin_saga() as saga:
            work = partial(reserve_product, self.item, self.item.article)
            await saga.run("reserve", work, undo=partial(release_product, self.item))
            await wait_for(self.approve)
            saga.complete()
        return []


class UndoMovedWithoutAlias(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        async with begin_saga() as saga:
            work = partial(reserve_product, self.item, self.item.article)
            await saga.run("reserve", work, undo=partial(cancel_reservation, self.item))
            await wait_for(self.approve)
            saga.complete()
        return []


class ActorDeleted(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        name, key = self.actor.username, self.actor.pk
        await wait_for(self.approve)
        return name, self.actor.pk == key


class Parent(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        child = once("create", Purchase.objects.create, case_name="Child", article=self.item.article)
        return [(await run("child", child, workflow=Child)).stage]


class Child(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        await wait_for(self.approve)
        return ["child"]


class Keys(BaseFlow, Workflow[Purchase]):
    async def compute_values(self):
        await wait_for(self.approve)
        return ["keys"]
