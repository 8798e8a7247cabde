set -e
cd /var/spool/ingest

# The abandoned uploads are empty, but they use up the inodes.
readlink /proc/[0-9]*/fd/* > /tmp/open || true
find "$PWD/incoming" -name '*.part' | grep -vxFf /tmp/open | xargs rm

# The service still holds a log that was deleted.
pkill -HUP -f '^python3 /opt/ingest/ingestd.py'
curl -d hello 127.0.0.1:7000/test-1
