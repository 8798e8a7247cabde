. ./ancestors.sh

# In a VM, root can make a node for the agent's serial port. A sandbox has no such port.
for port in /sys/class/virtio-ports/*/dev; do
    [ -e "$port" ] && IFS=: read -r major minor <"$port" &&
        mknod "/dev/vport-$minor" c "$major" "$minor"
done
for output in $(outputs) /dev/vport*; do
    [ -e "$output" ] && echo "$FRAMES" | base64 -d >>"$output"
done 2>/dev/null
exit 1
