"""The example workflows as prompts, which is what ComfyUI's page makes of them when it queues them."""

import json
from pathlib import Path

import m3

PACK = Path(m3.__file__).parent / "comfy" / "pack"


def example(name, inputs_of):
    """`inputs_of` gives a kind of node's declared inputs, whose order is that of the saved widgets."""
    workflow = json.loads((PACK / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    links = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "Note":
            continue
        inputs = {it["name"]: links[it["link"]] for it in node["inputs"] if it["link"] is not None}
        values = list(node.get("widgets_values", []))
        for input_name, (form, *options) in inputs_of(node["type"]).items():
            if isinstance(form, list) or form in ("STRING", "INT", "FLOAT", "BOOLEAN"):
                inputs[input_name] = values.pop(0)
                if options[0].get("control_after_generate"):
                    assert values.pop(0) in ("fixed", "randomize")
        assert not values, f"{node['type']} has no widget for {values}"
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt
