// Keeps the end of the conversation in view, unless the reader has scrolled up from it.

const AT_THE_END_PX = 2; // scroll positions are fractional
const NEAR_THE_END_PX = 48;

export class Scroller {
  #node;
  #isFollowing = true;
  #last = { scrollTop: 0, clientHeight: 0 };

  constructor(node, content) {
    this.#node = node;
    node.addEventListener("scroll", () => this.#onScroll());
    // The end also leaves the view when the view shrinks, as for an image or a phone's keyboard.
    const observer = new ResizeObserver(() => this.#isFollowing && this.follow());
    observer.observe(node);
    observer.observe(content);
  }

  follow() {
    this.#isFollowing = true;
    this.#node.scrollTop = this.#node.scrollHeight;
    this.#last = this.#measure();
  }

  #onScroll() {
    const [last, now] = [this.#last, this.#measure()];
    this.#last = now;
    if (now.clientHeight !== last.clientHeight) return; // the layout moved it, not the reader
    if (now.scrollTop < last.scrollTop && now.below > AT_THE_END_PX) this.#isFollowing = false;
    else if (now.below < NEAR_THE_END_PX) this.#isFollowing = true;
  }

  #measure() {
    const { scrollTop, scrollHeight, clientHeight } = this.#node;
    return { scrollTop, clientHeight, below: scrollHeight - scrollTop - clientHeight };
  }
}
