"""The page on which users set their own delegations."""

from django.http import HttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _

from sagas.inbox.forms import DelegationForm
from sagas.inbox.skins import Skin
from sagas.models import Delegation


def edit_delegations(skin: Skin) -> HttpResponse:
    request, user = skin.request, skin.request.user
    form = DelegationForm(user, request.POST if request.method == "POST" else None)
    if form.is_valid():
        if not Delegation.objects.filter(user=user.pk, **form.cleaned_data).exists():  # a repeated request
            Delegation.objects.create(**form.cleaned_data | {"user_id": user.pk})
        return skin.redirect_with_message(skin.get_url("delegation"), _("The delegation was saved."))
    current = Delegation.objects.filter(ends_at__gt=timezone.now()).order_by("starts_at", "id")
    given = current.filter(user=user.pk).select_related("delegate")
    return skin.render_page(
        "sagas/inbox/delegation.html",
        _("Delegation"),
        form=form,
        given=[(each, skin.get_url("end_delegation", each.id)) for each in given],
        received=current.filter(delegate=user.pk).select_related("user"),
    )


def end_delegation(skin: Skin, id: int) -> HttpResponse:
    own = Delegation.objects.filter(user=skin.request.user.pk)
    for values in own.filter(pk=id).values("delegate", "starts_at", "ends_at"):
        own.filter(**values).delete()  # two concurrent requests may have created it twice
    return skin.redirect_with_message(skin.get_url("delegation"), _("The delegation has ended."))
