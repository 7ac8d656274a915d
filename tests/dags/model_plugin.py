"""Makes a third-party model importable by the processes that a test starts."""

import os


def build_python_path(directory):
    """Returns PYTHONPATH with `directory` prepended."""
    return os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))


def install_model_plugin(directory, model_name, source_code):
    """Writes a distribution that registers the class `model_name.title()`, and returns its PYTHONPATH."""
    (metadata := directory / f"{model_name}-1.dist-info").mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {model_name}\nVersion: 1\n")
    entry_point = f"{model_name} = {model_name}:{model_name.title()}"
    (metadata / "entry_points.txt").write_text(f"[factorflow.models]\n{entry_point}\n")
    (directory / f"{model_name}.py").write_text(source_code)
    return build_python_path(directory)
