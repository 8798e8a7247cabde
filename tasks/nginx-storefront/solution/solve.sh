set -e
cp /solution/shop.conf /etc/nginx/sites-enabled/shop.conf
chmod 755 /srv/shop/assets
nginx -s reload
