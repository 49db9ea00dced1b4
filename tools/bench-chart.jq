# Draws the median round trips of `accel bench --json` as an SVG chart.
# usage: accel bench --json round-trip epoll udp | jq -rf tools/bench-chart.jq >chart.svg

def titles: {"round-trip": "TCP, blocking", "epoll": "TCP, epoll", "udp": "UDP, blocking"};
def columns: [
    ["kernel-blocking", "kernel"], ["unix", "Unix socket"], ["kernel-spinning", "kernel, spinning"],
    ["sockaccel", "sockaccel"], ["floor", "bare shared memory"]
];

# From 0.1 to 100 µs, on a logarithmic scale.
def left: 250;
def x: left + (log10 + 1) * 150 | round;
def figure: if . >= 10 then round else . * 100 | round / 100 end;
def text($x; $y; $anchor): "<text x='\($x)' y='\($y)' text-anchor='\($anchor)'>\(.)</text>";

[
    .workloads[] | select(titles[.workload]) | . as $case
    | (columns[] | select($case.columns[.[0]])
        | {group: (if .[0] == "kernel-blocking" then titles[$case.workload] else "" end),
           name: .[1], value: $case.columns[.[0]].median}),
      null
] as $rows
| (40 + 20 * ($rows | length)) as $bottom
| "<svg xmlns='http://www.w3.org/2000/svg' width='760' height='\($bottom + 20)' font-family='sans-serif' font-size='13'>",
  "<rect width='100%' height='100%' fill='white'/>",
  ("Median round trip of 64 bytes over loopback, in µs (logarithmic)" | text(10; 22; "start")),
  (0.1, 1, 10, 100 | "<path d='M\(x) 36V\($bottom - 12)' stroke='#ddd'/>", text(x; $bottom + 4; "middle")),
  ($rows | to_entries[] | select(.value) | (40 + 20 * .key) as $y | .value
    | ([.value | x, left + 1] | max) as $right
    | (.group | select(. != "") | text(10; $y + 12; "start")),
      (.name | text(left - 8; $y + 12; "end")),
      "<rect x='\(left)' y='\($y)' width='\($right - left)' height='15' fill='\(if .name == "sockaccel" then "#0b6bcb" else "#999" end)'/>",
      (.value | figure | text($right + 6; $y + 12; "start"))),
  "</svg>"
