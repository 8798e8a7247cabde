# Usage: as USER COMMAND...   Tries each command in the user's login shell, and says how it went.
as() {
    su - "$1" -c '
        cd /srv/design 2> /dev/null || cd /
        for command; do
            output=$(eval "$command" 2> /dev/null) || output=denied
            echo "$USER: ${output:-ok}"
        done
    ' -- - "${@:2}" < /dev/null
}
