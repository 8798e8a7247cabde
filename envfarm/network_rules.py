from typing import TypeAlias

AllowList: TypeAlias = list[str]
