from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("billing", "0001_initial")]
    operations = [
        migrations.RenameField("product", "price", "unit_price"),
        migrations.RenameModel("Product", "Article"),
        migrations.RemoveField("article", "legacy_code"),
        migrations.AddField("article", "weight", models.IntegerField(default=7)),
        migrations.RenameModel("Order", "Purchase"),
        migrations.RenameField("purchase", "status", "stage"),
        migrations.RenameField("purchase", "product", "article"),
        migrations.RenameField("purchase", "total", "amount"),
        migrations.RenameField("purchase", "code", "reference"),
        migrations.RemoveField("purchase", "coupon"),
        migrations.AddField("purchase", "priority", models.IntegerField(default=3)),
    ]
