set -e
gpasswd -a ben design
gpasswd -d dan design
cd /srv/design

find . -user dan -exec chown ana {} +
# A folder's owner can delete anything in it, whatever its sticky bit says.
chown root . final
chgrp -R design .
chmod -R u+rwX,g+rwX,o= .
find . -type d -exec chmod g+s {} +
chmod +t final
setfacl -R -m u:cleo:rX,d:u:cleo:rX,d:g::rwX,d:o::- .
