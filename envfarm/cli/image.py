"""`envfarm image build` and `envfarm image list`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from envfarm.cli.output import AsJson, Fields, print_json, reporting, take_stdout
from envfarm.cli.text import amount, columns, printable
from envfarm.errors import FarmError

if TYPE_CHECKING:
    from envfarm.farm.images import Image

app = typer.Typer(rich_markup_mode=None)

_NAME_HELP = "A bundled recipe, a .toml recipe, a Dockerfile, an archive or an OCI reference."


@app.callback(invoke_without_command=True)
def _image(context: typer.Context) -> None:
    """Build and list the root disks that VMs boot."""
    if context.invoked_subcommand is None:
        print(context.get_help())


@app.command()
def build(
    names: Annotated[list[str], typer.Argument(metavar="NAME...", help=_NAME_HELP)],
    as_json: AsJson = False,
) -> None:
    """Build images into the cache, unless they are there."""
    with reporting(as_json) as fields:
        raise typer.Exit(_build(names, fields))


def _build(names: list[str], fields: Fields) -> int:
    from envfarm.cli.display import Display
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.controller.progress import Progress
    from envfarm.farm.images import check_image, get_image
    from envfarm.farm.images.workshop import BuildError

    # A slip in the last name should not cost the first one's build.
    for name in names:
        check_image(name)
    progress, fields["images"] = Progress(), []

    async def work() -> None:
        # All are held to the end, so that a later one does not evict an earlier one.
        images = {}
        for name in dict.fromkeys(names):
            with progress.stage(f"building {printable(name)}"):
                images[name] = await get_image(name)
            fields["images"].append(_record(name, images[name]))
            print("  ".join(_cells(name, images[name])), flush=True)

    try:
        with Display(progress):
            return run_until_signal(work())
    except BuildError as error:
        for line in error.output.splitlines():
            print(f"  {printable(line.expandtabs())}", file=sys.stderr)
        raise FarmError(error.summary) from None


@app.command("list")
def list_images(
    names: Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help=_NAME_HELP)] = None,
    as_json: AsJson = False,
) -> None:
    """Show which images are built: the bundled ones, or those named."""
    from envfarm.cli.interrupts import run_until_signal
    from envfarm.farm.images import built_image, bundled_recipes

    async def work() -> None:
        images = [(name, await built_image(name)) for name in names or bundled_recipes()]
        if as_json:
            print_json([_record(*pair) for pair in images], take_stdout())
        else:
            print(columns([("NAME", "STATE", "SIZE", "DIGEST"), *(_cells(*p) for p in images)]))

    raise typer.Exit(run_until_signal(work()))


def _cells(name: str, image: "Image | None") -> tuple[str, ...]:
    if image is None:
        return printable(name), "not built", "-", "-"
    return printable(name), "built", amount(image.disk.stat().st_size), image.digest[:12]


def _record(name: str, image: "Image | None") -> dict[str, object]:
    if image is None:
        return {"name": name, "state": "not built", "size": None, "digest": None}
    size = image.disk.stat().st_size
    return {"name": name, "state": "built", "size": size, "digest": image.digest}
