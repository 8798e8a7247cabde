set -e
mkdir /mnt/uploads
mount -t tmpfs -o size=16m,mode=750,noexec,nosuid,nodev uploads /mnt/uploads
cp -a /srv/uploads/. /mnt/uploads
mount --bind /mnt/uploads /srv/uploads
umount /mnt/uploads

mount --rbind /srv/releases /srv/jail/releases
# Making a mount read-only does not reach the mounts inside it.
mount -o remount,bind,ro /srv/jail/releases
mount -o remount,bind,ro /srv/jail/releases/hotfixes

sysctl net.ipv4.ip_unprivileged_port_start=443
