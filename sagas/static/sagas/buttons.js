// Prevents an event's button from discarding unsaved edits in the change form.
"use strict";
window.addEventListener("load", () => {
    const panels = document.querySelector(".sagas-panels");
    const form = panels && document.getElementById(panels.dataset.form);
    if (!form) {
        return;
    }

    // The read-only status field follows its panel.
    document.addEventListener("sagas:refreshed", () => {
        for (const {dataset} of panels.querySelectorAll("[data-field]")) {
            const selector = `fieldset .field-${dataset.field} .readonly`;
            const matches = Array.from(form.querySelectorAll(selector)).filter((each) => !each.closest(".inline-group"));
            // In a row of several fields, the row has the class too, so the field's own box must be the closest match.
            const field = matches.find((each) => each.closest("[class*=field-]").classList.contains(`field-${dataset.field}`));
            field?.replaceChildren(dataset.fieldText);
        }
    });

    function getValue(field) {
        if (field.type === "checkbox" || field.type === "radio") {
            return field.checked;
        }
        if (field.type === "select-multiple") {
            // The admin's filter_horizontal widget selects its options only on submit.
            const selected = field.id.endsWith("_to") ? field.options : field.selectedOptions;
            return Array.from(selected, (option) => option.value).sort();
        }
        return field.value;
    }

    function serializeForm() {
        const fields = Array.from(form.elements).filter((field) => field.name && !field.id.endsWith("_from"));
        return JSON.stringify(fields.map((field) => [field.name, getValue(field)]));
    }

    // Taken after the admin's widgets have initialized, which they also do on load.
    let snapshot = null;
    setTimeout(() => (snapshot = serializeForm()));

    // Text typed before the page had loaded is in the snapshot, but differs from what the server sent.
    const hasChangedText = (field) => field.name && field.type === "text" && field.value !== field.defaultValue;
    const isEdited = () =>
        "unsaved" in panels.dataset ||
        (snapshot !== null && serializeForm() !== snapshot) ||
        Array.from(form.elements).some(hasChangedText) ||
        // Rich text editors copy their contents into the form only on submit.
        "hasEditorInput" in form.dataset;

    form.addEventListener("input", (event) => {
        if (event.target.isContentEditable) {
            form.dataset.hasEditorInput = "";
        }
    });

    panels.addEventListener("submit", (event) => {
        if (!isEdited()) {
            return;
        }
        event.preventDefault();
        panels.querySelector(".sagas-banner[role=alert]")?.remove();
        const warning = panels.querySelector("template.sagas-unsaved").content.firstElementChild.cloneNode(true);
        const save = warning.querySelector("[data-choice=save]");
        save.addEventListener("click", () => form.requestSubmit(form.querySelector("[name=_continue]")));
        warning.querySelector("[data-choice=discard]").addEventListener("click", () => {
            // A form can be submitted only while it is in the document.
            if (!event.target.isConnected) {
                event.target.hidden = true;
                panels.append(event.target);
            }
            event.target.submit();
        });
        // Outside the panel, which a refresh may replace.
        panels.append(warning);
        save.focus();
    });
});
