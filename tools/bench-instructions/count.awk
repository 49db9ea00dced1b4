# Reads a callgrind profile whose function names include their callers. Prints the instructions of
# one call of each `counted_` function, less all that lies below a call into the model NIC.
/^ob=/ { is_in_model = /libibverbs/ }
/^cob=/ { enters_model = !is_in_model && /libibverbs/ }
/^fn=/ {
    counted = match($0, /counted_[a-z_]+/) ? substr($0, RSTART + 8, RLENGTH - 8) : ""
    is_outermost = /^fn=counted_/
}
/^[0-9]/ {
    if (counted)
        total[counted] += $2 * (is_outermost - enters_model)
    enters_model = 0
}
END {
    for (counted in total)
        printf "%s\t%.0f\n", prefix counted, total[counted] / calls | "sort"
}
