set -euo pipefail
lost=$(git fsck --unreachable --no-reflogs)

newest() {
    git log --no-walk --format=%H --grep="$1" $(awk '$2 == "commit" { print $3 }' <<< "$lost") | sed -n 1p
}

git branch rate-limits "$(newest 'Limit users')"
git rebase --autostash "$(newest 'Add timeouts')"
for blob in $(awk '$2 == "blob" { print $3 }' <<< "$lost"); do
    if [[ $(git cat-file blob "$blob") == *"Rolling back"* ]]; then
        git cat-file blob "$blob" > RUNBOOK.md
    fi
done
