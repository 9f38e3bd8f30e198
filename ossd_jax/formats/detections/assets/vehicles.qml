<!DOCTYPE qgis PUBLIC 'http://mrcc.com/qgis.dtd' 'SYSTEM'>
<qgis version="3.22" styleCategories="Symbology">
  <renderer-v2 type="singleSymbol">
    <symbols>
      <symbol type="fill" name="0" alpha="1" clip_to_extent="0">
        <layer class="SimpleLine" enabled="1">
          <Option type="Map">
            <Option type="QString" name="line_color" value="255,214,0,255"/>
            <Option type="QString" name="line_width" value="0.3"/>
            <Option type="QString" name="line_width_unit" value="MM"/>
            <Option type="QString" name="joinstyle" value="miter"/>
          </Option>
          <data_defined_properties>
            <Option type="Map">
              <Option type="Map" name="properties">
                <Option type="Map" name="outlineColor">
                  <Option type="bool" name="active" value="true"/>
                  <Option type="int" name="type" value="3"/>
                  <Option type="QString" name="expression" value="CASE WHEN attribute('change') = 'arrived' THEN '#76ff03' WHEN attribute('change') = 'departed' THEN '#ff40ff' WHEN &quot;class&quot; = 'large_vehicle' THEN '#00e5ff' ELSE '#ffd600' END"/>
                </Option>
              </Option>
              <Option type="QString" name="type" value="collection"/>
            </Option>
          </data_defined_properties>
        </layer>
        <!-- A ring's first edge is the front. Drawing from the ring keeps the arrowhead right in any map projection.
             A guessed front gets none. In a shapefile its field is front_scor. -->
        <layer class="GeometryGenerator" enabled="1">
          <Option type="Map">
            <Option type="QString" name="SymbolType" value="Fill"/>
            <Option type="QString" name="units" value="MapUnit"/>
            <Option type="QString" name="geometryModifier" value="if(coalesce(attribute('front_score'), attribute('front_scor')) >= $min_front_score, make_polygon(make_line(
              centroid(make_line(point_n($geometry, 1), point_n($geometry, 2))),
              line_interpolate_point(make_line(point_n($geometry, 2), point_n($geometry, 3)), 0.25 * distance(point_n($geometry, 2), point_n($geometry, 3))),
              line_interpolate_point(make_line(point_n($geometry, 1), point_n($geometry, 4)), 0.25 * distance(point_n($geometry, 1), point_n($geometry, 4))))), NULL)"/>
          </Option>
          <symbol type="fill" name="@0@1" alpha="1" clip_to_extent="0">
            <layer class="SimpleFill" enabled="1">
              <Option type="Map">
                <Option type="QString" name="color" value="255,214,0,255"/>
                <Option type="QString" name="outline_style" value="no"/>
              </Option>
              <data_defined_properties>
                <Option type="Map">
                  <Option type="Map" name="properties">
                    <Option type="Map" name="fillColor">
                      <Option type="bool" name="active" value="true"/>
                      <Option type="int" name="type" value="3"/>
                      <Option type="QString" name="expression" value="CASE WHEN attribute('change') = 'arrived' THEN '#76ff03' WHEN attribute('change') = 'departed' THEN '#ff40ff' WHEN &quot;class&quot; = 'large_vehicle' THEN '#00e5ff' ELSE '#ffd600' END"/>
                    </Option>
                  </Option>
                  <Option type="QString" name="type" value="collection"/>
                </Option>
              </data_defined_properties>
            </layer>
          </symbol>
        </layer>
      </symbol>
    </symbols>
  </renderer-v2>
  <layerGeometryType>2</layerGeometryType>
</qgis>
