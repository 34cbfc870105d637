#!/bin/busybox sh
# The guest's first process. It mounts the host's root read-only and the lab's folder on /run/lab,
# then runs each job that the second serial port names, and answers with its exit status.
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod "$module"; done

transport=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o "$transport,ro,cache=loose" host /host
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t devtmpfs dev /host/dev
mkdir /host/dev/shm
mount -t tmpfs shm /host/dev/shm
mount -t tmpfs run /host/run
mkdir /host/run/lab
mkdir -m 1777 /host/run/tmp
mount -t 9p -o "$transport,cache=mmap" lab /host/run/lab

exec 3<>/dev/ttyS1
stty raw -echo <&3
echo ready >&3

run() {
    set +e
    chroot /host /bin/sh "/run/lab/$1.sh" >"/host/run/lab/$1.log" 2>&1 </dev/null 3>&-
    echo "$1 $?" >&3
}

# Busybox's `read` drops half a line when a child of its shell ends. So the shell that reads has no
# children: it leaves each job an orphan, which the first process reaps.
while read -r job <&3; do (run "$job" &); done &
wait "$!"
