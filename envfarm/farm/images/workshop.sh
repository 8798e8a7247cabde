#!/bin/sh
# Usage: workshop.sh SITE OUT. Runs SITE/job.sh as root of namespaces of its own.
# The job sees the host's programs read-only, SITE at /site, OUT at /out, and the host's network.
set -eu
exec 2>&1
site=$1 out=$2

if [ $$ != 1 ]; then
  # Only here, as root, can a plain user remove files that belong to an image's other users.
  trap 'rm -rf "$site/work" 2>/dev/null || { sleep 1; rm -rf "$site/work"; }' EXIT
  unshare --mount --pid --ipc --uts --kill-child sh "$0" "$@" &
  trap 'kill -KILL $!; wait; exit 143' TERM
  wait $!
  exit
fi

umask 022
root=$site/root
mkdir "$root" "$site/work" "$site/work/tmp"
mount -t tmpfs -o mode=755 tmpfs "$root"
cd "$root"

bind() {
  if [ -d "$1" ]; then mkdir -p "./$2"; else mkdir -p "./${2%/*}" && : >"./$2"; fi
  mount --bind "$1" "./$2"
}
lend() {
  [ ! -e "$1" ] || { bind "$1" "$2" && mount -o remount,bind,ro "./$2"; }
}

for path in /usr /bin /sbin /lib /lib64 /etc/alternatives /etc/ld.so.cache /etc/resolv.conf \
  /etc/hosts /sys/devices/system/cpu; do
  lend $path $path
done
mkdir -p dev proc run var sys/fs/cgroup etc/containers
mount -t tmpfs -o mode=755 tmpfs dev
# A device on a read-only mount can be written to, but keeps its owner and mode.
for name in null zero full random urandom tty; do lend /dev/$name /dev/$name; done
mkdir dev/pts dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
lend "$site/lent" /dev/envfarm
mount -t proc proc proc
bind "$site" /site
bind "$site/work/tmp" /tmp
bind "$site/work/tmp" /var/tmp
bind "$out" /out
index=0
while [ -e "$site/base-$index" ]; do
  lend "$site/base-$index" /bases/$index
  index=$((index + 1))
done
echo 'root:x:0:0::/tmp:/bin/sh' >etc/passwd
echo 'root:x:0:' >etc/group
: >etc/containers/registries.conf
echo '{"default": [{"type": "insecureAcceptAnything"}]}' >etc/containers/policy.json
hostname dev

mkdir host
pivot_root . host
cd /
umount --lazy --no-mtab host
rmdir host
sh -eu /site/job.sh
