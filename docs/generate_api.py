"""Writes docs/api.md from the signatures and docstrings of the public API. `make docs` runs it."""

from pathlib import Path

import griffe

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
OUTPUT_PATH = REPOSITORY_ROOT / "docs" / "api.md"
# None selects every public function and class that the module defines.
PUBLIC_NAMES = {
    "ossd_jax": [
        "detect_vehicles",
        "count_vehicles",
        "compare_vehicles",
        "VehicleResults",
        "track_vehicles",
        "Tracks",
        "Detector",
        "Detections",
        "rotated_iou",
        "paired_rotated_iou",
        "rotated_diou_loss",
        "rotated_nms",
        "register_backbone",
        "InputError",
    ],
    "ossd_jax.analysis.counting": ["CountResults"],
    "ossd_jax.inference.scanning.comparison": ["ComparisonResults"],
    "ossd_jax.errors": ["UndecidedGsdWarning"],
    "ossd_jax.records": ["Labels", "ImageEntry", "LabelSet"],
    "ossd_jax.geometry.boxes": ["box_corners", "boxes_from_corners", "transform_boxes"],
    "ossd_jax.inference.scanning": ["detect_in_file"],
    "ossd_jax.inference.weights": ["Weights", "load_weights", "save_weights"],
    "ossd_jax.inference.closeups": None,
    "ossd_jax.formats.georeference": ["read_georeference", "Georeference"],
    "ossd_jax.formats.labels": ["read_labels", "write_labels"],
    "ossd_jax.formats.splits": ["split_images"],
    "ossd_jax.evaluation.matches": ["match_detections", "MatchResult"],
    "ossd_jax.evaluation.metrics": ["score"],
    "ossd_jax.evaluation.pipeline": ["evaluate_models", "EvaluationOptions"],
    "ossd_jax.scenes": ["draw_scene", "draw_vehicles", "SyntheticVideo"],
    "ossd_jax.formats.video": ["write_video"],
    "ossd_datasets.batches": ["load_batches"],
}
_INTERNAL_METHODS = {"detect_without_validation", "run_first_stage", "build_header", "generate_rows", "build_columns"}
_MAX_LINE_LENGTH = 100
_HEADER = """# API reference

`make docs` generates this page from the docstrings. [The Python library](library.md) has the examples.
"""


def format_signature(function: griffe.Function) -> str:
    """Returns the signature of `function` as a Python code block, with one parameter per line if it is long."""
    parameters = []
    for parameter in function.parameters:
        if parameter.kind is griffe.ParameterKind.keyword_only and "*" not in parameters:
            parameters.append("*")
        if parameter.kind is griffe.ParameterKind.var_keyword:
            parameters.append(f"**{parameter.name}: {parameter.annotation}")
        elif parameter.name not in ("self", "cls"):
            default = "" if parameter.default is None else f" = {parameter.default}"
            parameters.append(f"{parameter.name}: {parameter.annotation}{default}")
    signature = f"{function.name}({', '.join(parameters)}) -> {function.returns}"
    if len(signature) > _MAX_LINE_LENGTH:
        lines = "".join(f"    {parameter},\n" for parameter in parameters)
        signature = f"{function.name}(\n{lines}) -> {function.returns}"
    return f"```python\ndef {signature}: ...\n```"


def format_list_item(name: str, description: str) -> str:
    """Returns a Markdown list item for `name`, with its `description` on the same line."""
    return f"- `{name}`: {' '.join(description.split())}" if description else f"- `{name}`"


def format_docstring(member: griffe.Object) -> list[str]:
    """Returns the Markdown blocks for the Google-style docstring of `member`."""
    if member.docstring is None:
        return []
    blocks = []
    for section in member.docstring.parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    ):
        title = section.kind.value.capitalize()
        if title == "Text":
            blocks.append(section.value)
        elif title == "Admonition":
            blocks.append(f"{section.title}: {section.value.description}")
        elif title in ("Returns", "Yields"):
            blocks.append(f"{title}: {' '.join(section.value[0].description.split())}")
        else:
            names = [getattr(item, "name", None) or str(item.annotation) for item in section.value]
            items = map(format_list_item, names, [item.description for item in section.value])
            blocks += [f"{title}:", "\n".join(items)]
    return blocks


def format_class_members(definition: griffe.Class) -> list[str]:
    """Returns the Markdown blocks for the public fields, properties and documented methods of `definition`."""
    fields = []
    methods = []
    sections = definition.docstring.parse("google", warnings=False) if definition.docstring else []
    skipped_names = {item.name for section in sections if section.kind.value == "attributes" for item in section.value}
    for base in definition.resolved_bases:
        if base.name in PUBLIC_NAMES["ossd_jax"]:
            fields.append(f"- The members of [`{base.name}`](#{base.name.lower()})")
            skipped_names |= base.members.keys()
    for name, member in definition.all_members.items():
        if name in _INTERNAL_METHODS | skipped_names or (name.startswith("_") and name != "__call__"):
            continue
        if member.is_function and member.docstring:
            methods += [f"#### `{definition.name}.{name}`", format_signature(member), *format_docstring(member)]
        elif member.is_attribute and (member.annotation or member.docstring):
            label = f"{name}: {member.annotation}" if member.annotation else name
            fields.append(format_list_item(label, member.docstring.value if member.docstring else ""))
    return ["\n".join(fields), *methods] if fields else methods


def list_public_names(module: griffe.Module) -> list[str]:
    """Returns the names of the public functions and classes that `module` defines."""
    members = [member for member in module.members.values() if not member.is_alias and member.is_public]
    return [member.name for member in members if member.is_function or member.is_class]


def generate_api_reference() -> str:
    """Returns the text of docs/api.md. The source is parsed, not imported."""
    loader = griffe.GriffeLoader(search_paths=[REPOSITORY_ROOT, REPOSITORY_ROOT / "datasets"], allow_inspection=False)
    loader.load("ossd_jax")
    loader.load("ossd_datasets")
    contents = [f"- [`{name}`](#{name.replace('.', '')})" for name in PUBLIC_NAMES]
    blocks = [_HEADER.strip(), "\n".join(contents)]
    for module_name, names in PUBLIC_NAMES.items():
        module = loader.modules_collection[module_name]
        blocks.append(f"## `{module_name}`")
        for name in names or list_public_names(module):
            member = module[name]
            blocks.append(f"### `{name}`")
            if member.is_class:
                blocks += [*format_docstring(member), *format_class_members(member)]
            else:
                blocks += [format_signature(member), *format_docstring(member)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(generate_api_reference(), "utf-8")
