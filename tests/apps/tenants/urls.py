from django.contrib import admin
from django.urls import include, path
from rest_framework import routers, serializers, viewsets

from sagas.api import WorkflowViewSetMixin
from tests.apps.tenants.models import Claim, Expense


class ClaimSerializer(serializers.ModelSerializer):
    class Meta:
        model = Claim
        fields = ("slug", "status", "payment", "note")


class ClaimViewSet(WorkflowViewSetMixin, viewsets.ModelViewSet):
    """It keeps the default permission class, which allows anyone."""

    queryset = Claim.objects.all()
    serializer_class = ClaimSerializer
    lookup_field = "slug"

    def get_queryset(self):
        return self.queryset.filter(tenant=getattr(self.request.user, "last_name", "a"))


class ExpenseSerializer(serializers.ModelSerializer):
    class Meta:
        model = Expense
        fields = ("id", "status", "note")


class ExpenseViewSet(WorkflowViewSetMixin, viewsets.ModelViewSet):
    queryset = Expense.objects.all()
    serializer_class = ExpenseSerializer


router = routers.SimpleRouter()
router.register("claims", ClaimViewSet)
router.register("expenses", ExpenseViewSet)

urlpatterns = [
    path("admin/", admin.site.urls),
    path("api/sagas/", include("sagas.api.urls")),
    path("api/", include(router.urls)),
]
