"""Prints the services in the order in which they start."""

import tomllib
from graphlib import TopologicalSorter
from pathlib import Path


def main() -> None:
    services = tomllib.loads(Path(__file__).with_name("services.toml").read_text())["services"]
    needs = {name: service["needs"] for name, service in services.items()}
    for name in TopologicalSorter(needs).static_order():
        print(f"{name} on port {services[name]['port']}")


if __name__ == "__main__":
    main()
