from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import path
from django.views.decorators.csrf import csrf_exempt

from sagas import EventInvalid, EventRefused

from .models import Purchase
from .workflows import PurchaseFlow


@csrf_exempt
def payment_webhook(request, pk):
    purchase = get_object_or_404(Purchase, pk=pk)
    try:
        PurchaseFlow.confirm_payment.send(purchase, data=request.POST, key=request.POST["delivery"])
    except EventInvalid:
        return HttpResponse(status=400)
    except EventRefused:
        return HttpResponse(status=409)
    return HttpResponse(status=204)


urlpatterns = [path("payments/<int:pk>/", payment_webhook)]
