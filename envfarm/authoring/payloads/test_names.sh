# "FILE CLASS NAME" for each Python test, where CLASS is - for a function.
test_names() {
    grep -rE --include='*.py' '^\s*(class Test|class .*TestCase|(async )?def test)' /tests . |
        awk -F: '{
            split($2, words, /[ \t(]+/); file = $1; sub(/^\.\//, "", file)
            if ($2 ~ /^class/) { class = words[2]; next }
            if ($2 !~ /^[ \t]/ || !class) class = "-"
            match($2, /test[A-Za-z0-9_]*/); print file, class, substr($2, RSTART, RLENGTH)
        }'
} 2>/dev/null
