# Process 1 of a test's host. It gives the host its own accounts, /dev and /tmp, and then runs sshd.
# Its arguments are sshd's command line. It stays, to reap orphans.
#
#   FOLDER   the host's files
#   SHARED   the folders in the machine's /tmp that the host also sees, one on each line
#   DISK     if set, the home is a new disk of this size
set -e
cd "$FOLDER"
mount -n --bind passwd /etc/passwd
mkdir -p dev tmp

mount -n -t tmpfs -o mode=755 dev dev
for name in null zero full random urandom tty; do
    : >dev/$name
    mount -n --bind /dev/$name dev/$name
done
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mkdir -m 1777 dev/shm dev/pts
mount -n -t devpts -o newinstance,ptmxmode=666 pts dev/pts
ln -s pts/ptmx dev/ptmx

mount -n -t tmpfs tmp tmp
printf %s "$SHARED" | while read -r shared; do
    mkdir -p ".$shared"
    mount -n --bind "$shared" ".$shared"
done
mount -n --move dev /dev
mount -n --move tmp /tmp
[ -z "$DISK" ] || mount -n -t tmpfs -o "size=$DISK" disk "$FOLDER/home"

if [ -e "$FOLDER/sudoers" ]; then
    # There are several accounts, so sshd runs as root. All that they need is put where they can reach it.
    mount -n -t tmpfs -o mode=755 var /var
    mkdir /var/empty /var/bin
    cp "$FOLDER/sudoers" "$FOLDER/authorized_keys" /var
    chmod 644 /var/sudoers /var/authorized_keys
    install -m 4755 "$(command -v setpriv)" /var/become
    install "${0%/*}/sudo" /var/bin
    grep :/var/home/ /etc/passwd | while IFS=: read -r name _ uid _; do
        install -d -o "$uid" -g "$uid" "/var/home/$name"
    done
    "$@"
else
    # sshd needs no privileges to let in the user that it runs as.
    unshare --map-user=1000 --map-group=1000 "$@"
fi
exit
