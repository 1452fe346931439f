// Copies cells between two caches. A thread takes one vector of a cell's key, and one of its value.

fn run(group: vec3<u32>, thread: u32) {
    let at = group.x * THREADS + thread;
    let vector = group.y;
    let head = group.z;
    if at < p.cells {
        let old = p.from_cell + at;
        let cell = p.to_cell + at;
        set_copy(head, vector * p.to_cells + cell, original(head, vector * p.from_cells + old));
        set_copy(head, (p.to_cells + cell) * p.vectors + vector, original(head, (p.from_cells + old) * p.vectors + vector));
    }
}
