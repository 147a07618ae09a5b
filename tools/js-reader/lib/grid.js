// Shapes, chunk grids and boxes. A box is `{ start, shape }`, in an array's coordinates.

export const product = (lengths) => lengths.reduce((a, b) => a * b, 1);
export const sameShape = (a, b) => a.length === b.length && a.every((length, axis) => length === b[axis]);
export const sameBox = (a, b) => sameShape(a.start, b.start) && sameShape(a.shape, b.shape);
export const wholeBox = (shape) => ({ start: shape.map(() => 0), shape });
export const gridShape = ({ shape, chunks }) => shape.map((length, axis) => Math.ceil(length / chunks[axis]));

/** The C-order position of `point` within `box`. */
export function positionIn(box, point) {
  return point.reduce((position, x, axis) => position * box.shape[axis] + (x - box.start[axis]), 0);
}

export function intersect(a, b) {
  const start = a.start.map((x, axis) => Math.max(x, b.start[axis]));
  const end = a.start.map((x, axis) => Math.min(x + a.shape[axis], b.start[axis] + b.shape[axis]));
  return { start, shape: end.map((x, axis) => Math.max(0, x - start[axis])) };
}

/** The points of `box`, in C order. A box with no axes has one. */
export function* points({ start, shape }) {
  const point = [...start];
  for (let left = product(shape); left > 0; left--) {
    yield [...point];
    for (let axis = shape.length - 1; axis >= 0 && ++point[axis] === start[axis] + shape[axis]; axis--) {
      point[axis] = start[axis];
    }
  }
}

/** The coordinates of the chunks that `box` touches. */
export function chunksTouching(box, chunks) {
  if (product(box.shape) === 0) return [];
  const start = box.start.map((x, axis) => Math.floor(x / chunks[axis]));
  const shape = box.start.map((x, axis) => Math.ceil((x + box.shape[axis]) / chunks[axis]) - start[axis]);
  return points({ start, shape });
}

/** Copies the elements that two boxes share from `source` to `target`, each of which holds its box in C order. */
export function copyOverlap(source, sourceBox, target, targetBox, elementSize) {
  const overlap = intersect(sourceBox, targetBox);
  // Trailing axes that the overlap spans fully on both sides merge into one run of bytes.
  const spans = (axis) => [sourceBox, targetBox].every((box) => box.shape[axis] === overlap.shape[axis]);
  let runAxis = Math.max(0, overlap.shape.length - 1);
  while (runAxis > 0 && spans(runAxis)) runAxis--;
  const runBytes = product(overlap.shape.slice(runAxis)) * elementSize;
  const runs = { start: overlap.start, shape: overlap.shape.map((length, axis) => (axis < runAxis ? length : 1)) };
  for (const point of points(runs)) {
    const from = positionIn(sourceBox, point) * elementSize;
    target.set(source.subarray(from, from + runBytes), positionIn(targetBox, point) * elementSize);
  }
}
