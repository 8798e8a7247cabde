set -e
# The loop goes first, or it starts the server again. That server does not exit on SIGTERM.
pkill -KILL -f '^bash /srv/billing/41/keep-up'
kill -KILL $(lsof -t -i :8080 -s TCP:LISTEN)
while [ -n "$(ss -Hltn 'sport = 8080')" ]; do sleep 0.2; done

setsid -f runuser -u billing -- python3 /srv/billing/42/server.py &> /var/log/billing-42.log
curl -s --retry 60 --retry-delay 1 --retry-connrefused '127.0.0.1:8080/quote?seats=2'
