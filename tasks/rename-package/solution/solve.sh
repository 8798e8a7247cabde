#!/bin/bash
set -euo pipefail

mv mailer notify
mv notify/utils.py notify/templates.py
rm notify/legacy.py
sed -i -e '/legacy/d' -e 's/, "format_fax"//' notify/__init__.py

sed -i -E -e '/X-Mailer/!s/\bmailer\b/notify/g' -e 's/\bMail\b/Message/g' -e 's/\butils\b/templates/g' \
    README.md channels.ini notify/*.py notify/channels/*.py
