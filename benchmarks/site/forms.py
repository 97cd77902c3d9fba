from django import forms


class ConfirmationForm(forms.Form):
    reference = forms.CharField(max_length=20)
