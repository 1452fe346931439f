// The browser's storage, which may be turned off, full, or hold what another program left on this address.

function shelf(name) {
  const tried = (action, otherwise) => (...words) => {
    try {
      return action(globalThis[name], ...words);
    } catch {
      return otherwise;
    }
  };
  return {
    keys: tried((storage) => Object.keys(storage), []),
    get: tried((storage, key) => JSON.parse(storage.getItem(key)), null),
    /** Returns whether it is stored. */
    set: tried((storage, key, value) => storage.setItem(key, JSON.stringify(value)) ?? true, false),
    remove: tried((storage, key) => storage.removeItem(key)),
  };
}

/** Lasts through a reload. */
export const ofTab = shelf("sessionStorage");
/** Lasts for good, and all tabs share it. */
export const ofBrowser = shelf("localStorage");

/** A name that nothing else has. Later ones sort after earlier ones. */
export const token = () => `${Date.now().toString(36)}${Math.random().toString(36).slice(2)}`;
