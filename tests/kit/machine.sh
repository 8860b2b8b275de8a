#!/usr/bin/env bash
# The first process of a pretend machine, in new namespaces: machine.sh NAME HOSTS [FOLDER...]
#
# It writes only to memory. It ends when its input closes, and the kernel then ends the machine's
# other processes and frees its files. Each FOLDER under /tmp stays in view.
set -euo pipefail
name=$1 hosts=$2
shift 2

mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -m 1777 /run/tmp
mkdir /run/sshd /run/tmp/home
for folder in "$@"; do
    mkdir -p "/run$folder"
    mount --rbind "$folder" "/run$folder"
done
mount --rbind /run/tmp /tmp

# sshd takes a user's home from this file.
awk -F: -v OFS=: '$1 == "root" { $6 = "/tmp/home"; $7 = "/bin/bash" } 1' /etc/passwd > /run/passwd
mount --bind /run/passwd /etc/passwd
echo "$hosts" > /run/hosts
mount --bind /run/hosts /etc/hosts
hostname "$name"
ip link set lo up

echo ready
cat > /dev/null
