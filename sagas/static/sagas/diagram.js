// Draws a workflow's state diagram. Dagre computes the layout; every label is set as text, never as markup.
"use strict";
{
    const BOX_HEIGHT = 36;
    const CAPTION_HEIGHT = 18;
    const MIN_SCALE = 0.75;

    function appendElement(parent, tag, attributes = {}, text = "") {
        const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
        for (const [name, value] of Object.entries(attributes)) {
            element.setAttribute(name, value);
        }
        element.textContent = text;
        return parent.appendChild(element);
    }

    function joinClasses(flags) {
        return Object.keys(flags).filter((name) => flags[name]).join(" ");
    }

    function measureText(svg, kind, text) {
        const group = appendElement(svg, "g", {class: kind});
        const width = appendElement(group, "text", {}, text).getComputedTextLength();
        group.remove();
        return width;
    }

    function computeLayout(svg, {states, transitions}, rankdir) {
        const graph = new dagre.graphlib.Graph();
        graph.setGraph({rankdir, nodesep: 16, edgesep: 14, ranksep: rankdir === "LR" ? 64 : 44, marginx: 8, marginy: 8});
        // Numbered, since a state may be named like a property of Object.prototype.
        const ids = new Map(states.map((state, index) => [state.name, `s${index}`]));
        for (const state of states) {
            const width = Math.max(...[state.label, state.caption].map((text) => measureText(svg, "state current", text))) + 32;
            graph.setNode(ids.get(state.name), {...state, width, height: BOX_HEIGHT + (state.caption ? CAPTION_HEIGHT : 0)});
        }
        for (const transition of transitions) {
            const size = transition.label ? {width: measureText(svg, "transition taken", transition.label) + 12, height: 18} : {};
            const line = {...transition, ...size, labelpos: "c", weight: transition.taken ? 4 : 1};
            graph.setEdge(ids.get(transition.source), ids.get(transition.target), line);
        }
        // A terminal that only a cancellation reaches has no edge. A hidden edge ranks it with the other terminals.
        const last = transitions.findLast((transition) => states.some((state) => state.terminal && state.name === transition.target));
        for (const state of states.filter((state) => last && state.terminal)) {
            if (!graph.inEdges(ids.get(state.name)).length) {
                graph.setEdge(ids.get(last.source), ids.get(state.name), {isHidden: true});
            }
        }
        dagre.layout(graph);
        graph.edges().filter((edge) => graph.edge(edge).isHidden).forEach((edge) => graph.removeEdge(edge));
        return graph;
    }

    // Return a path through `points` whose tangents follow the diagram's direction.
    function buildPath(points, isHorizontal) {
        return points.reduce((path, to, index) => {
            const from = points[index - 1];
            if (!from) {
                return `M${to.x},${to.y}`;
            }
            const [x, y] = [(from.x + to.x) / 2, (from.y + to.y) / 2];
            const controlPoints = isHorizontal ? `${x},${from.y} ${x},${to.y}` : `${from.x},${y} ${to.x},${y}`;
            return `${path} C${controlPoints} ${to.x},${to.y}`;
        }, "");
    }

    // Return the point at which an edge meets the side of `box` that faces `towards`.
    function getEndpoint(box, towards, isHorizontal) {
        const getOffset = (distance, limit) => Math.max(-limit, Math.min(limit, distance / 5));
        return isHorizontal
            ? {x: box.x + Math.sign(towards.x - box.x) * (box.width / 2 + 2), y: box.y + getOffset(towards.y - box.y, 9)}
            : {x: box.x + getOffset(towards.x - box.x, box.width / 2 - 16), y: box.y + Math.sign(towards.y - box.y) * (box.height / 2 + 2)};
    }

    function routeEdge(graph, edge, isHorizontal) {
        const transition = graph.edge(edge);
        const box = graph.node(edge.v);
        if (edge.v === edge.w) {
            const [x, y] = isHorizontal ? [box.x, box.y + box.height / 2] : [box.x + box.width / 2, box.y];
            return isHorizontal
                ? `M${x - 10},${y} C${x - 24},${y + 26} ${x + 24},${y + 26} ${x + 10},${y + 2}`
                : `M${x},${y - 8} C${x + 30},${y - 22} ${x + 30},${y + 22} ${x + 2},${y + 8}`;
        }
        // The edge is straight where it passes its label.
        const inner = transition.points.slice(1, -1).flatMap((point, index, all) => {
            if (!transition.label || Math.hypot(point.x - transition.x, point.y - transition.y) > 1) {
                return [point];
            }
            const next = all[index + 1] ?? graph.node(edge.w);
            const [dx, dy] = isHorizontal ? [Math.sign(next.x - point.x) * transition.width / 2, 0] : [0, Math.sign(next.y - point.y) * 6];
            return [{x: point.x - dx, y: point.y - dy}, {x: point.x + dx, y: point.y + dy}];
        });
        const waypoints = inner.length > 1 || graph.hasEdge(edge.w, edge.v) ? inner : [];
        const target = graph.node(edge.w);
        return buildPath([getEndpoint(box, waypoints[0] ?? target, isHorizontal), ...waypoints, getEndpoint(target, waypoints.at(-1) ?? box, isHorizontal)], isHorizontal);
    }

    function drawDiagram(container) {
        container.replaceChildren();
        const svg = appendElement(container, "svg");
        const data = JSON.parse(container.dataset.graph);
        let graph = computeLayout(svg, data, "LR");
        const isHorizontal = graph.graph().width * MIN_SCALE <= container.clientWidth;
        if (!isHorizontal) {
            graph = computeLayout(svg, data, "TB");
        }
        const definitions = appendElement(svg, "defs");
        for (const kind of ["possible", "taken"]) {
            const shape = {viewBox: "0 0 10 10", refX: 9, refY: 5, markerWidth: 9, markerHeight: 9, orient: "auto"};
            const marker = appendElement(definitions, "marker", {id: `sagas-${kind}`, markerUnits: "userSpaceOnUse", ...shape});
            appendElement(marker, "path", {d: "M0,0 L10,5 L0,10 z", class: `arrowhead ${kind}`});
        }
        const root = appendElement(svg, "g");
        const [lines, labels] = [appendElement(root, "g"), appendElement(root, "g")];
        for (const edge of graph.edges().sort((a, b) => graph.edge(a).taken - graph.edge(b).taken)) {
            const {label, taken, timer, x, y, width, height} = graph.edge(edge);
            const kind = {class: joinClasses({transition: true, taken, timer})};
            const markerUrl = `url(#sagas-${taken ? "taken" : "possible"})`;
            appendElement(appendElement(lines, "g", kind), "path", {d: routeEdge(graph, edge, isHorizontal), "marker-end": markerUrl});
            if (label) {
                const group = appendElement(labels, "g", kind);
                if (edge.v === edge.w) {
                    group.setAttribute("transform", isHorizontal ? "translate(0 10)" : "translate(8 0)");
                }
                appendElement(group, "rect", {x: x - width / 2 + 2, y: y - height / 2, width: width - 4, height, rx: 4});
                appendElement(group, "text", {x, y}, label);
            }
        }
        for (const id of graph.nodes()) {
            const {label, caption, cssClass, terminal, visited, current, x, y, width, height} = graph.node(id);
            const group = appendElement(root, "g", {class: `${cssClass} ${joinClasses({state: true, terminal, visited, current})}`});
            appendElement(group, "rect", {x: x - width / 2, y: y - height / 2, width, height, rx: terminal ? height / 2 : 7});
            appendElement(group, "text", {x, y: caption ? y - CAPTION_HEIGHT / 2 : y}, label);
            if (caption) {
                appendElement(group, "text", {x, y: y + CAPTION_HEIGHT / 2, class: "caption"}, caption);
            }
        }
        const box = root.getBBox();
        const [width, height] = [box.width + 12, box.height + 12];
        const scale = Math.max(MIN_SCALE, Math.min(1, container.clientWidth / width));
        svg.setAttribute("viewBox", `${box.x - 6} ${box.y - 6} ${width} ${height}`);
        svg.setAttribute("width", Math.floor(width * scale));
        svg.setAttribute("height", Math.floor(height * scale));
        container.dataset.drawnWidth = container.clientWidth;
    }

    function drawDiagrams() {
        for (const container of document.querySelectorAll(".sagas-diagram")) {
            if (container.dataset.drawnWidth !== String(container.clientWidth)) {
                drawDiagram(container);
            }
        }
    }

    drawDiagrams();
    window.addEventListener("resize", drawDiagrams);
    document.addEventListener("sagas:refreshed", drawDiagrams);
}
