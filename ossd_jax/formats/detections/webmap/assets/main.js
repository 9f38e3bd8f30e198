// The entry point. Layers are stacked in the order of their creation.

import { initDownloads } from "downloads";
import { initImageryLayer } from "imagery_layer";
import { initMapView } from "map_view";
import { initPersistence } from "persistence";
import { initPopups } from "popups";
import { initReviewControls } from "review_controls";
import { publishChange } from "store";
import { initSummaryPanel } from "summary_panel";
import { initVehicleLayer } from "vehicle_layer";
import { initZoneLayer } from "zone_layer";
import { initZoneTable } from "zone_table";

publishChange();
initSummaryPanel();
initZoneTable();
initDownloads();
initReviewControls();
initMapView();
initImageryLayer();
initZoneLayer();
initVehicleLayer();
initPopups();
initPersistence();
document.body.classList.add("ready");
