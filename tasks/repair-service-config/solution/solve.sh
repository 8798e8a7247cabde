#!/bin/bash
set -euo pipefail

sed -i -f /solution/repair.sed services.toml
