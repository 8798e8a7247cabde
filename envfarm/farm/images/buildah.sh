# What jobs in the workshop call.

# vfs copies the whole image for each layer, so it is only for disks that cannot hold an overlay.
cd /site/work
mkdir lower upper work probe
driver=vfs
if mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,userxattr overlay probe; then
  driver=overlay
  umount probe
fi 2>/dev/null
printf '[storage]\ndriver = "%s"\ngraphroot = "/site/work/store"\nrunroot = "/run/store"\n' \
  $driver >/etc/containers/storage.conf
export HOME=/tmp XDG_RUNTIME_DIR=/run BUILDAH_ISOLATION=chroot
export CONTAINERS_STORAGE_CONF=/etc/containers/storage.conf

# load FOLDER NAME
load() {
  id=$(buildah pull --quiet "dir:$1")
  buildah tag "$id" "$2"
}

# pack NAME OPTION...: writes the image's disk and its description.
pack() {
  buildah inspect --type image "$1" >/site/inspected.json
  root=$(buildah mount "$(buildah from --pull-never "$1")")
  shift
  cd "$root"
  for needed in dev:755 etc:755 proc:555 root:700 run:755 sys:555 tmp:1777; do
    [ -e ${needed%:*} ] || [ -L ${needed%:*} ] || mkdir -m ${needed#*:} ${needed%:*}
  done
  rm -f etc/resolv.conf etc/hostname etc/hosts run/.containerenv
  mksquashfs . /out/root.squashfs "$@" -quiet -no-progress -mem 256M -exit-on-error
}
