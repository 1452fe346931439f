"""The little of ComfyUI and torch that the nodes use, after ComfyUI's documentation for custom nodes."""

import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

NODE = "7"


class Interrupted(BaseException):
    """As in ComfyUI, `except Exception` does not see it."""


class Tensor:
    def __init__(self, array):
        self.array = array

    def __getitem__(self, index):
        return Tensor(self.array[index])

    def float(self):
        return Tensor(self.array.astype(np.float32))

    def cpu(self):
        return self

    detach = cpu

    def numpy(self):
        return self.array


class Comfy:
    """A ComfyUI that has just started in `root`, and has loaded the custom node folder `pack`."""

    def __init__(self, monkeypatch, root, pack):
        self.root = root
        self.folders = {
            kind: [root / "models" / kind] for kind in ("text_encoders", "diffusion_models", "vae", "loras")
        }
        self.free_bytes = 1000
        self.freed = []  # The calls that reached ComfyUI's own free_memory.
        self.bar, self.texts, self.notices = [], [], []
        self.cancel_at = None  # The cancel button is pressed when a line of text starts with this.
        self.interrupted = False

        for name in [name for name in sys.modules if name.startswith("m3.comfy")]:
            del sys.modules[name]
        for name, members in self._modules().items():
            module = ModuleType(name)
            vars(module).update(members)
            monkeypatch.setitem(sys.modules, name, module)
        self.management = sys.modules["comfy.model_management"]
        self.nodes = runpy.run_path(str(pack / "__init__.py"))["NODE_CLASS_MAPPINGS"]

    def inputs(self, kind):
        declared = self.nodes[kind].INPUT_TYPES()
        return declared["required"] | declared.get("optional", {})

    def options(self, kind, name):
        return self.inputs(kind)[name][0]

    def run(self, kind, **given):
        """Runs a node with its widgets' defaults, but for those that are given."""
        node, values = self.nodes[kind], self._validated(kind, given)
        assert node.INPUT_TYPES()["hidden"] == {"node": "UNIQUE_ID"}
        outputs = getattr(node(), node.FUNCTION)(node=NODE, **values)
        assert isinstance(outputs, dict) or len(outputs) == len(node.RETURN_TYPES)
        return outputs

    def fingerprint(self, kind, **given):
        """ComfyUI runs a node again if this has changed."""
        return self.nodes[kind].IS_CHANGED(node=NODE, **self._validated(kind, given))

    def queue(self, prompt):
        """Runs each node of a prompt whose ids are in the order of its links. Lists must have one item."""
        results = {}
        for key, step in sorted(prompt.items(), key=lambda item: int(item[0])):
            kind = step["class_type"]
            if not kind.startswith("M3"):
                continue
            given = {name: results[it[0]][it[1]] if isinstance(it, list) else it for name, it in step["inputs"].items()}
            results[key] = self.run(kind, **given)
            if getattr(self.nodes[kind], "OUTPUT_IS_LIST", None):
                results[key] = [only for (only,) in results[key]]
        return results

    def _validated(self, kind, given):
        values = dict(given)
        for name, (form, options) in self.inputs(kind).items():
            if isinstance(form, list):
                assert values.setdefault(name, form[0]) in form
            elif "default" in options:
                value = values.setdefault(name, options["default"])
                assert "min" not in options or options["min"] <= value <= options["max"]
        return values

    def _modules(self):
        server = SimpleNamespace(client_id="page", send_sync=self._send, send_progress_text=self._show)
        return {
            "torch": {"from_numpy": Tensor},
            "server": {"PromptServer": SimpleNamespace(instance=server)},
            "comfy": {},
            "comfy.utils": {"ProgressBar": self._progress_bar},
            "comfy.model_management": {
                "free_memory": lambda *arguments, **named: self.freed.append((arguments, named)),
                "get_free_memory": lambda device: self.free_bytes,
                "unload_all_models": lambda: self.management.free_memory(1e30, "gpu"),
                "soft_empty_cache": lambda: None,
                "throw_exception_if_processing_interrupted": self._obey_cancel,
            },
            "folder_paths": {
                "models_dir": str(self.root / "models"),
                "add_model_folder_path": lambda kind, path: self.folders.setdefault(kind, []).append(Path(path)),
                "get_folder_paths": lambda kind: list(map(str, self.folders[kind])),
                "get_filename_list": lambda kind: sorted(self._files(kind)),
                "get_full_path_or_raise": lambda kind, name: self._files(kind)[name],
                "get_output_directory": lambda: str(self.root / "output"),
                "get_input_directory": lambda: str(self.root / "input"),
                "get_save_image_path": self._save_path,
            },
        }

    def _progress_bar(self, total):
        return SimpleNamespace(update_absolute=lambda value: self.bar.append(value / total))

    def _send(self, event, data, client):
        assert (event, data["node"], client) == ("m3.notice", NODE, "page")
        self.notices.append(data["message"])

    def _show(self, text, node, client):
        assert (node, client) == (NODE, "page")
        self.texts.append(text)
        if self.cancel_at and text.startswith(self.cancel_at):
            self.cancel_at, self.interrupted = None, True

    def _obey_cancel(self):
        if self.interrupted:
            self.interrupted = False
            raise Interrupted

    def _files(self, kind):
        return {path.name: str(path) for folder in self.folders[kind] for path in folder.glob("*.safetensors")}

    def _save_path(self, prefix, output):
        start = Path(output, prefix)
        subfolder = start.parent.resolve().relative_to(Path(output).resolve())
        start.parent.mkdir(parents=True, exist_ok=True)
        count = 1 + len({path.stem for path in start.parent.glob(f"{start.name}_*")})
        return str(start.parent), start.name, count, str(subfolder), prefix
