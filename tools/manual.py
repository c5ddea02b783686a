"""An mkdocs hook that brings in the files beside `docs/` that the manual links to."""

from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
PAGES = {
    "README.md": "index.md",
    "CONTRIBUTING.md": "contributing.md",
    "CHANGELOG.md": "changelog.md",
}


def on_files(files, config):
    for source, name in PAGES.items():
        files.append(File.generated(config, name, content=(ROOT / source).read_text()))
    for path in (ROOT / "LICENSE", *ROOT.glob("examples/*.py")):
        files.append(
            File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path))
        )
    return files


def on_page_markdown(markdown, **_):
    markdown = markdown.replace("](docs/", "](").replace("](../", "](")
    for source, name in PAGES.items():
        markdown = markdown.replace(f"]({source}", f"]({name}")
    return markdown
