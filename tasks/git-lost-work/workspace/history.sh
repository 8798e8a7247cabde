# Set-up runs this and deletes it. Fixed names and dates give fixed hashes.
set -e
hour=0

commit() {
    hour=$((hour + 1))
    local when="$((1709280000 + hour * 3600)) +0000" who=$1 message=$2
    shift 2
    git add -A
    GIT_AUTHOR_DATE=$when GIT_COMMITTER_DATE=$when \
        git -c user.name="$who" -c user.email="${who,}@example.org" commit -qm "$message" "$@"
}

git init -qb main
git config user.name Noor
git config user.email noor@example.org

printf '[gateway]\nport = 8443\nworkers = 4\n' > gateway.ini
printf '/orders orders:8000\n' > routes.txt
commit Noor "Start the gateway's config"
printf '/users users:8000\n' >> routes.txt
commit Ivo "Route users"

git switch -qc rate-limits
printf '/orders 100/s\n' > limits.txt
commit Ivo "Limit orders"
printf '/users 500/s\n' >> limits.txt
commit Ivo "Limit users"
sed -i 's/500/5/' limits.txt
commit Ivo "Limit users" --amend
sed -i 's| 5/| 50/|' limits.txt
commit Ivo "Limit users" --amend

git switch -q main
printf '/search search:8000\n' >> routes.txt
commit Noor "Route search"
printf 'orders 2s\nusers 1s\nsearch 5s\n' > timeouts.txt
commit Ivo "Add timeouts"

printf '# Runbook\n\n## Deploying\n\nDrain one node, deploy, and watch its 5xx rate.\n' > RUNBOOK.md
git add RUNBOOK.md
printf '\n## Rolling back\n\nPin release 7c41, then restart the nodes in reverse order.\n' >> RUNBOOK.md
git add RUNBOOK.md

git reset -q --hard HEAD~2
git branch -qD rate-limits
printf 'Ask in the platform channel.\n' > SUPPORT.md
commit Noor "Say where to get help"
sed -i 's/workers = 4/workers = 12/' gateway.ini
git reflog expire --expire=now --all
rm -f .git/ORIG_HEAD
