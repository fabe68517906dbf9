# Compares pairs of measurements, taking them in turn so that a change in the machine's pace falls
# on both. The scripts that compare matchwire with other programs source it.
# shellcheck shell=bash

names=() ours=() theirs=()

# Adds the row named $1. The commands $2 and $3 each print one number, in the same unit.
row() {
    names+=("$1") ours+=("$2") theirs+=("$3")
}

# Prints the value in a line from `matchwire bench --json`.
json_value() {
    sed -E 's/.*"value":([^,]*),.*/\1/'
}

# Waits until something listens on TCP port $1.
await_listener() {
    local try
    for ((try = 0; try < 200; try++)); do
        if grep -qsE "$(printf ':%04X 0+:0000 0A' "$1")" /proc/net/tcp /proc/net/tcp6; then return; fi
        sleep 0.05
    done
}

# Prints the median, least and greatest of the numbers on standard input.
spread() {
    sort -g | awk '{ at[NR] = $1 } END { printf "%.4g\t%.3g\t%.3g", at[int((NR + 1) / 2)], at[1], at[NR] }'
}

# Measures the rows whose names start with $2 and on, or else all of them, $1 times each.
compare() {
    local rounds=$1 at round pairs status=0
    shift
    printf 'row\tmatchwire\tother\tmedian ratio\tleast\tgreatest\n'
    for at in "${!names[@]}"; do
        if (($#)) && ! grep -qE "^($(IFS='|' && echo "$*"))" <<<"${names[at]}"; then continue; fi
        pairs=$(for ((round = 0; round < rounds; round++)); do echo "$(${ours[at]}) $(${theirs[at]})"; done)
        if awk '!($1 > 0 && $2 > 0) { is_missing = 1 } END { exit !is_missing }' <<<"$pairs"; then
            echo "${names[at]}: one side gave no result" >&2
            status=1
            continue
        fi
        printf '%s\t%s\t%s\t%s\n' "${names[at]}" \
            "$(cut -d' ' -f1 <<<"$pairs" | spread | cut -f1)" \
            "$(cut -d' ' -f2 <<<"$pairs" | spread | cut -f1)" \
            "$(awk '{ print $1 / $2 }' <<<"$pairs" | spread)"
    done
    return "$status"
}
