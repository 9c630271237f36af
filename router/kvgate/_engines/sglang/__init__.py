"""SGLang."""

#: What `/admin/backends`, `plan --engine` and doctor's profiles call this engine.
NAME = "sglang"
