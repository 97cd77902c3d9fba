from functools import partial

from django import forms

from sagas import (
    Cancelled,
    Event,
    Failure,
    State,
    Success,
    Workflow,
    WorkflowError,
    activity,
    begin_saga,
    once,
    run,
    start_task,
    when_all,
)
from tests.apps.tenants.models import Bundle, Claim, Docket, Expense, GiftVoucher, Memo, Voucher

# The names for which perform_work() raises.
failing_functions = set()


class ReasonForm(forms.Form):
    reason = forms.CharField(help_text="The claimant reads this.")


class DetailsForm(forms.Form):
    text = forms.CharField(required=False)
    count = forms.IntegerField(required=False)
    amount = forms.DecimalField(required=False)
    ratio = forms.FloatField(required=False)
    day = forms.DateField(required=False)
    timestamp = forms.DateTimeField(required=False)
    urgent = forms.BooleanField(required=False)
    size = forms.ChoiceField(choices=[("s", "Small"), ("Big", [("l", "Large")])], required=False)
    tags = forms.MultipleChoiceField(choices=[("x", "X"), ("y", "Y")], required=False)
    voucher = forms.ModelChoiceField(Voucher.objects.all(), required=False)
    extra = forms.JSONField(required=False)


def is_not_blocked(claim):
    return not claim.blocked


class ClaimFlow(Workflow[Claim]):
    review = State(initial=True)
    paying = State()
    paid = Success()
    rejected = Failure(message="claim rejected")
    withdrawn = Cancelled(message="claim withdrawn")

    approve = Event(source=review, target=paying, permission="tenants.approve_claim", conditions=[is_not_blocked])
    reject = Event(source=review, target=rejected, form=ReasonForm)
    rework = Event(source=review, target=review)
    annotate = Event(source=review, form=DetailsForm)
    confirm = Event(source=paying, target=paid, hold=True)
    bounce = Event(source=[review, paying], target=rejected, manual=False)

    @annotate.handler
    def save_details(self, data):
        if data["text"] == "reject":
            raise WorkflowError("No notes today \ud800")
        self.item.note = repr({name: value for name, value in data.items() if value})


def is_own(claim, user):
    return claim.tenant == user.last_name


class PaymentFlow(Workflow[Claim]):
    tracks = "payment"

    unpaid = State(initial=True)
    settled = Success()
    declined = Failure(message="payment declined")

    pay = Event(source=unpaid, target=settled, permission=is_own)
    decline = Event(source=unpaid, target=declined, permission=is_own)
    reject = Event(source=unpaid, target=declined)


class VoucherFlow(Workflow[Voucher]):
    open = State(initial=True)
    closed = Success()
    close = Event(source=open, target=closed)


class GiftFlow(Workflow[GiftVoucher]):
    open = State(initial=True)
    closed = Success()
    close = Event(source=open, target=closed)


class DocketFlow(Workflow[Docket]):
    open = State(initial=True)
    closed = Success()
    close = Event(source=open, target=closed)


class MemoFlow(Workflow[Memo]):
    open = State(initial=True)
    closed = Success()
    close = Event(source=open, target=closed)


def perform_work(name, *rest):
    if name in failing_functions:
        raise RuntimeError(f"{name} is down \0 \ud800")
    return f"receipt for {name}"


@activity(retries=0)
def charge():
    return perform_work("charge")


def release(result):
    perform_work("release")


class BundleFlow(Workflow[Bundle]):
    packing = State(initial=True)
    sent = Success()
    dropped = Failure(message="bundle dropped")
    cancelled = Cancelled(message="bundle cancelled")

    @packing.enter
    async def pack(self):
        once("quote", perform_work, "quote")
        if self.item.plan == "charge":
            await run("charge", charge())
            return self.sent
        if self.item.plan == "task":
            await start_task(self.review_claims())
            return self.sent
        async with begin_saga() as saga:
            await saga.run("reserve", partial(perform_work, "reserve"), undo=release)
            if self.item.plan == "unwind":
                raise WorkflowError("out of stock")
            claims = once("claims", list, self.item.claims.order_by("pk"))
            legs = [saga.run("claim", claim, undo=release, workflow=ClaimFlow) for claim in claims]
            legs += [saga.run("part", partial(perform_work, "part", n), undo=release) for n in range(self.item.width)]
            await when_all(legs)
            saga.complete()
        return self.sent

    async def review_claims(self):
        for claim in once("claims", list, self.item.claims.order_by("pk")):
            await run("claim", claim, workflow=ClaimFlow)


class ReceiptForm(forms.Form):
    receipt = forms.FileField()
    method = forms.CharField(required=False)
    rejection = forms.CharField(required=False)


class ReceiptModelForm(forms.ModelForm):
    class Meta:
        model = Expense
        fields = ("receipt",)


class LinkForm(forms.Form):
    claim = forms.ModelChoiceField(Claim.objects.all(), required=False)
    claims = forms.ModelMultipleChoiceField(Claim.objects.all(), required=False)
    memo = forms.ModelChoiceField(Memo.objects.all(), required=False)


class OwnLinkForm(forms.Form):
    memo = forms.ModelChoiceField(Memo.objects.none())

    def __init__(self, *args, row, actor, **kwargs):
        super().__init__(*args, **kwargs)
        self.fields["memo"].queryset = Memo.objects.filter(tenant=row.tenant)
        self.fields["memo"].help_text = f"For {actor} in {row.tenant}"


def has_small_receipt(expense):
    return not expense.receipt or expense.receipt.size < 10_000_000


class ExpenseFlow(Workflow[Expense]):
    draft = State(initial=True)
    filed = Success()

    attach = Event(source=draft, form=ReceiptForm, permission=is_own, conditions=[has_small_receipt])
    submit = Event(source=draft, target=filed, form=ReceiptModelForm, permission=is_own)
    link = Event(source=draft, form=LinkForm)
    link_own = Event(source=draft, form=OwnLinkForm, permission=is_own)

    @attach.handler
    def store_receipt(self, data):
        upload = data["receipt"]
        match data["method"]:
            case "related":
                self.item.attachments.create(file=upload)
            case "field_save":
                self.item.receipt.save(upload.name, upload, save=False)
            case _:
                self.item.receipt = upload
                self.item.note = self.item.receipt.name
                if data["method"] == "row_save":
                    self.item.save()
        if data["rejection"]:
            raise WorkflowError(data["rejection"])

    @submit.handler
    def assign_receipt(self, data):
        self.item.receipt = data["receipt"]
