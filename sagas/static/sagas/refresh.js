// Keeps a run's page, or a row's panels, up to date by replacing the sections that have changed.
"use strict";
{
    const FOCUSABLE = "a[href], button, summary, [tabindex]";
    const MAX_DELAY_MS = 30000;
    const page = document.querySelector("[data-refresh-url]");
    const toggle = document.getElementById("sagas-auto-refresh");
    const warning = toggle.querySelector("[role=status]");
    const fingerprints = new Map(Array.from(page.children, (section) => [section.id, getFingerprint(section)]));
    let failureCount = 0;

    // Return the markup of `section` without the parts that differ in every rendering.
    function getFingerprint(section) {
        const copy = section.cloneNode(true);
        copy.querySelectorAll("[name=csrfmiddlewaretoken], [name=_key], .sagas-diagram > *").forEach((each) => each.remove());
        copy.querySelectorAll("[data-drawn-width]").forEach((each) => each.removeAttribute("data-drawn-width"));
        return copy.outerHTML;
    }

    function replaceSection(current, updated) {
        const focused = current.contains(document.activeElement) ? document.activeElement : null;
        const details = updated.querySelectorAll("details");
        current.querySelectorAll("details").forEach((each, index) => details[index]?.toggleAttribute("open", each.open));
        current.replaceWith(updated);
        // Never focus a button of a later visit: a key press must not act on a state that the user has not seen.
        const getIdentity = (each) => [each.href, each.form?.action, each.form?.elements._visit?.value, each.tagName].join();
        if (focused) {
            Array.from(updated.querySelectorAll(FOCUSABLE)).find((each) => getIdentity(each) === getIdentity(focused))?.focus({preventScroll: true});
        }
    }

    async function refreshPage() {
        const response = await fetch(page.dataset.refreshUrl, {redirect: "error", signal: AbortSignal.timeout(MAX_DELAY_MS)});
        const updated = new DOMParser().parseFromString(await response.text(), "text/html").getElementById(page.id);
        if (!response.ok || !updated) {
            throw new Error(`The server responded with status ${response.status}.`);
        }
        for (const section of Array.from(updated.children)) {
            const fingerprint = getFingerprint(section);
            if (fingerprints.get(section.id) !== fingerprint) {
                fingerprints.set(section.id, fingerprint);
                replaceSection(page.children.namedItem(section.id), section);
            }
        }
        page.dataset.refreshMs = updated.dataset.refreshMs ?? "";
        document.dispatchEvent(new Event("sagas:refreshed"));
    }

    async function poll() {
        const selection = getSelection();
        const isCopying = !selection.isCollapsed && page.contains(selection.anchorNode);
        if (toggle.control.checked && !document.hidden && !isCopying) {
            failureCount = await refreshPage().then(() => 0, () => failureCount + 1);
            warning.hidden = !failureCount;
        }
        schedulePoll();
    }

    function schedulePoll() {
        toggle.hidden = !page.dataset.refreshMs;
        if (page.dataset.refreshMs) {
            setTimeout(poll, Math.min(page.dataset.refreshMs * 2 ** failureCount, MAX_DELAY_MS));
        }
    }

    schedulePoll();
}
